"""Import tables as MEDS."""
