"""Takes over other people's files: their nodes, their axes and their outputs."""
