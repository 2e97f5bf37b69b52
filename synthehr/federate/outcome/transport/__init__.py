"""Everything that reaches into Flower's private interfaces."""
