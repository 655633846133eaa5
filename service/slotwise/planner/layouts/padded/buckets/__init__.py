"""The shapes that a static-shape device warms: how they are made, read and looked up."""
