"""Patient Health Timelines: fit a tokenizer, and turn MEDS events into token arrays and back.

fitting   fit (from records) or summary (from counts alone); both use vocabulary, bins and rules
encoding  records, then layout, then encode; decode goes back
sampling  grammar compiles a tokenizer into the arrays of vocab_arrays
"""
