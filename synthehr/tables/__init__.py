"""Import tables as MEDS.

`importer` is the way in. The steps are:

1. `source` finds the table files, and a `mapping` says how their rows become events.
2. `extract` reads them in batches, with `cells` for times and numbers. Ids and codes are dictionary-encoded, and the
   events go to an `external_sort`.
3. `decode` turns each distinct id and code into its final form.
4. `output` takes the events back by subject, repairs their `flaws`, and writes them to the `output_folder`.

`skip_log` accounts for every row that was not imported as it stood.
"""
