"""What this package knows of other projects' internals. Importing it imports none of them."""
