"""The linear path: with certain moves, a soft expert and no discount, z = exp(α·V) solves z = M·z + b."""
