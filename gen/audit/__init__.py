"""Known mistakes and correct variants at work: the audit, and the names of failures."""
