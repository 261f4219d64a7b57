"""quantscope's own Relax passes. None changes an integer result, and a build is correct without any of them."""
