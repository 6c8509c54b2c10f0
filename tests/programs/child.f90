! Tags 20 J, in the run of whichever process starts it.
program child
  use moneq
  use, intrinsic :: iso_c_binding, only: c_int
  implicit none
  interface
    subroutine planted_burn(joules) bind(c)
      import
      integer(c_int), value :: joules
    end subroutine planted_burn
  end interface

  call moneq_start_tag("fortran")
  call planted_burn(20)
  call moneq_end_tag("fortran")
end program child
