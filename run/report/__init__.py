"""Result files, and what is made from them: JUnit XML, a web page and `gate report`'s table."""
