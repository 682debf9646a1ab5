"""What the commands, the pages and the API ask of the store. There is no HTTP here."""
