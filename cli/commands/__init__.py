"""Each command is a function from options to a Result. `synthehr` loads on first use, so --help is instant."""
