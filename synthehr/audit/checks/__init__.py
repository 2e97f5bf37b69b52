"""The checks of an audit, one kind to a file. `synthehr.audit.checklist` lists them and says how to add one."""
