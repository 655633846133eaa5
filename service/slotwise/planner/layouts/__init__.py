"""What each layout does with an admitted step: cut, pick shapes, take it in, fill and count."""
