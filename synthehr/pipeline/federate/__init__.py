"""One function for each `federate` command."""
