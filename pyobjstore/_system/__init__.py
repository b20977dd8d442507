"""What all layers need of C, the kernel and the terminal."""
