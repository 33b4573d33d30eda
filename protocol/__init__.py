"""What nodes and clients say to each other, and the runtime that carries it."""
