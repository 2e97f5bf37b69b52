"""The figures and curves that compare two cohorts."""
