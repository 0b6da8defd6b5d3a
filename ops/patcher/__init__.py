"""Our part of a ModelPatcher: where packed layers go, what memory they need, and how their weights are handed out."""
