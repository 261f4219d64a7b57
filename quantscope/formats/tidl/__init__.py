"""Texas Instruments' TIDL: layer traces, and the compiler's side files."""
