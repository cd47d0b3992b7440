"""Group-equivariant capsules, whose poses are elements of a group."""
