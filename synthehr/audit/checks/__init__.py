"""The checks of an audit, one kind to a file."""
