# cmake -S . -B build -Dmoneq_DIR="$(moneq config --cmakedir)" && cmake --build build
cmake_minimum_required(VERSION 3.13)
project(pi C)

find_package(moneq REQUIRED)

add_executable(pi pi.c)
target_link_libraries(pi PRIVATE moneq::moneq)
