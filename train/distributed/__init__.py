"""Data-parallel training over MPI or Gloo. A process that was launched alone never imports mpi4py."""
