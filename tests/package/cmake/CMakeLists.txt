cmake_minimum_required(VERSION 3.19)
project(consumer CXX)

foreach(version 999 0...<0.1)
  find_package(tidegate ${version} QUIET)
  if(tidegate_FOUND)
    message(FATAL_ERROR "Tidegate ${tidegate_VERSION} was taken for ${version}")
  endif()
endforeach()
find_package(tidegate 0.1 REQUIRED)
# As a second part of a project would.
find_package(tidegate 0.1...999 REQUIRED)

add_executable(arena arena.cc)
target_compile_features(arena PRIVATE cxx_std_17)
target_link_libraries(arena PRIVATE tidegate::tidegate)
