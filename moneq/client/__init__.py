"""What runs inside a rank. It never imports numpy or h5py, nor mpi4py first."""
