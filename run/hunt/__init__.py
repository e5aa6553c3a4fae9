"""`gate hunt`: draws cases from an operation's space, and shrinks those that fail."""
