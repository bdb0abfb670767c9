"""Works out ahead of time what does not depend on the inputs' values: sizes, constants and branches."""
