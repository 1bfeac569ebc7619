"""What families are built from. Only this package reads weights, and knows how ranks split them."""
