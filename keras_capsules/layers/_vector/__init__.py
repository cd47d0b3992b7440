"""Vector capsules, whose lengths are their activations: CapsNet and DeepCaps."""
