"""Headers that several families share."""
