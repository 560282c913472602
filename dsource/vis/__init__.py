"""Pictures of examples: `examples` reads them, `panels` decides what to draw for one, and `gallery` shows a grid.

`overlays` draws masks and boxes, and `vocabularies` finds the words for token ids.
"""
