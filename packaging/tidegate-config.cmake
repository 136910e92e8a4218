# Defines tidegate::tidegate: the C interface, and the adapters' headers.

if(NOT TARGET tidegate::tidegate)
  get_filename_component(_tidegate_prefix "${CMAKE_CURRENT_LIST_FILE}" REALPATH)
  get_filename_component(_tidegate_prefix "${_tidegate_prefix}/../../../.." ABSOLUTE)
  add_library(tidegate::tidegate SHARED IMPORTED)
  set_target_properties(tidegate::tidegate PROPERTIES
    IMPORTED_LOCATION "${_tidegate_prefix}/lib/libtidegate.so.0"
    IMPORTED_SONAME libtidegate.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_tidegate_prefix}/include")
  unset(_tidegate_prefix)
endif()
