"""GMM, minimisation and profiling, as pure steps over a batch of problems."""
