"""Pictures of examples: `panels` decides what to draw for one example, and `gallery` lays out and shows a grid."""
