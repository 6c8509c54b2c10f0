! Pi by the midpoint rule, with its loop tagged.
!
!     mpifort -O2 $(moneq config --fortran) pi.f90 $(moneq config --libs) -o pi
!     mpiexec -n 2 ./pi
program midpoint
  use mpi
  use moneq
  implicit none
  integer, parameter :: strips = 400000000
  integer :: rank, ranks, strip, error
  double precision :: x, share = 0, pi = 0

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)

  call moneq_initialize()

  call moneq_start_tag("integrate")
  do strip = rank, strips - 1, ranks
    x = (strip + 0.5d0)/strips
    share = share + 4/(1 + x*x)/strips
  end do
  call moneq_end_tag("integrate")

  call MPI_Reduce(share, pi, 1, MPI_DOUBLE_PRECISION, MPI_SUM, 0, MPI_COMM_WORLD, error)
  if (rank == 0) print '(a, f10.8)', "pi is about ", pi

  call moneq_finalize()
  call MPI_Finalize(error)
end program midpoint
