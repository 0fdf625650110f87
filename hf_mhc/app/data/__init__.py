"""From files to batches: `files`, `formats`, `rows`, `encoding`, and then `sequences` or `stream`."""
