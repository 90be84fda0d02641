"""Tables, records and the selection of records."""
