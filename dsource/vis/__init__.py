"""Pictures of examples: `examples` reads them, `panels` decides what to draw for one, and `gallery` shows a grid."""
