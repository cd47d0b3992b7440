"""Matrix capsules: 4x4 poses with separate activations."""
