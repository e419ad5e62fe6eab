"""How fast a loader is, and what holds it back."""
