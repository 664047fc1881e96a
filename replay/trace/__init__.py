"""The file formats: schema, hashes, reading, writing and the journal."""
