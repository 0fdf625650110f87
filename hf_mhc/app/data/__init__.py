"""The data pipeline, from files to batches.

`files` finds a source's files, `formats` reads their rows, `rows` interprets a row as a text, a chat or token ids, and
`encoding` tokenizes that into a document. `sequences` cuts or packs cached documents, and `streaming` does so lazily.
"""
