# find_package(moneq) gives two targets. In a project with Fortran, both have `use moneq`.
#
#   moneq::moneq    for an MPI program. It is defined if CMake finds MPI, and brings that in.
#   moneq::serial   for a program without MPI

get_filename_component(_moneq_lib "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
set(_moneq_include "${_moneq_lib}/include")

if(NOT TARGET moneq::core)
  add_library(moneq::core SHARED IMPORTED)
  # The run path is spelled out, or installing the program would strip it.
  set_target_properties(moneq::core PROPERTIES
    IMPORTED_LOCATION "${_moneq_lib}/libmoneq.so"
    IMPORTED_SONAME libmoneq.so
    INTERFACE_INCLUDE_DIRECTORIES "${_moneq_include}"
    INTERFACE_LINK_OPTIONS "LINKER:-rpath,${_moneq_lib}")
endif()
set(_moneq_links moneq::core)

if(CMAKE_Fortran_COMPILER_LOADED)
  if(NOT TARGET moneq_fortran)
    add_library(moneq_fortran STATIC EXCLUDE_FROM_ALL "${_moneq_include}/moneq.F90")
    set_target_properties(moneq_fortran PROPERTIES
      POSITION_INDEPENDENT_CODE ON
      Fortran_MODULE_DIRECTORY "${CMAKE_BINARY_DIR}/moneq"
      INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_BINARY_DIR}/moneq")
    file(MAKE_DIRECTORY "${CMAKE_BINARY_DIR}/moneq")
    target_link_libraries(moneq_fortran PUBLIC moneq::core)
  endif()
  list(INSERT _moneq_links 0 moneq_fortran)
endif()

if(NOT TARGET moneq::serial)
  add_library(moneq::serial INTERFACE IMPORTED)
  set_target_properties(moneq::serial PROPERTIES
    INTERFACE_COMPILE_DEFINITIONS MONEQ_SERIAL
    INTERFACE_LINK_LIBRARIES "${_moneq_links}")
endif()

if(NOT TARGET moneq::moneq)
  # The glue is compiled in a language that the project has, so that both get the same MPI.
  set(_moneq_glue "${_moneq_include}/moneq_glue.c")
  set(_moneq_language C)
  if(CMAKE_CXX_COMPILER_LOADED AND NOT CMAKE_C_COMPILER_LOADED)
    set(_moneq_language CXX)
    set(_moneq_glue "${_moneq_include}/moneq_glue.cpp")
  elseif(NOT CMAKE_C_COMPILER_LOADED)
    if(CMAKE_Fortran_COMPILER_LOADED)
      find_package(MPI QUIET COMPONENTS Fortran)
    endif()
    # FindMPI would otherwise take whichever mpicc is first on the path.
    string(REGEX REPLACE "mpif(ort|90|77)([^/]*)$" "mpicc\\2" _moneq_mpicc "${MPI_Fortran_COMPILER}")
    if(NOT MPI_C_COMPILER AND _moneq_mpicc MATCHES "mpicc[^/]*$" AND EXISTS "${_moneq_mpicc}")
      set(MPI_C_COMPILER "${_moneq_mpicc}" CACHE FILEPATH "MPI compiler for C")
    endif()
    enable_language(C)
  endif()
  find_package(MPI QUIET)
  if(MPI_${_moneq_language}_FOUND)
    # By itself, or it would get the options that MPI has for the project's other languages.
    if(NOT TARGET moneq_glue)
      add_library(moneq_glue OBJECT EXCLUDE_FROM_ALL "${_moneq_glue}")
      set_target_properties(moneq_glue PROPERTIES POSITION_INDEPENDENT_CODE ON)
      target_link_libraries(moneq_glue PRIVATE moneq::core MPI::MPI_${_moneq_language})
    endif()
    foreach(_moneq_language C CXX Fortran)
      if(MPI_${_moneq_language}_FOUND AND TARGET MPI::MPI_${_moneq_language})
        list(APPEND _moneq_links MPI::MPI_${_moneq_language})
      endif()
    endforeach()
    add_library(moneq::moneq INTERFACE IMPORTED)
    set_target_properties(moneq::moneq PROPERTIES
      INTERFACE_SOURCES "$<TARGET_OBJECTS:moneq_glue>"
      INTERFACE_LINK_LIBRARIES "${_moneq_links}")
  elseif(NOT moneq_FIND_QUIETLY)
    message(STATUS "moneq: no MPI was found, so there is only moneq::serial. Set MPI_HOME for moneq::moneq.")
  endif()
endif()
