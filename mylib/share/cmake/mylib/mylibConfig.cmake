# Defines the target mylib::mylib. Linking it brings the headers and torch, and registers the operators.
#
# torch's own config is not used: with a CUDA build of torch it demands a CUDA toolkit, even for a CPU program.

if(TARGET mylib::mylib)
  return()
endif()

get_filename_component(_mylib_package "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

set(_mylib_hints ${TORCH_INSTALL_PREFIX} "${_mylib_package}/../torch")
if(EXISTS "${_mylib_package}/_torch_root.txt")  # left by a build in a checkout or in the user's cache
  file(STRINGS "${_mylib_package}/_torch_root.txt" _mylib_built_against)
  list(APPEND _mylib_hints "${_mylib_built_against}")
endif()
foreach(_mylib_prefix IN LISTS CMAKE_PREFIX_PATH)
  list(APPEND _mylib_hints "${_mylib_prefix}" "${_mylib_prefix}/../..")
endforeach()
find_path(MYLIB_TORCH_ROOT include/ATen/ATen.h HINTS ${_mylib_hints} NO_DEFAULT_PATH DOC "The torch that mylib was built for")
if(NOT MYLIB_TORCH_ROOT)
  set(mylib_FOUND FALSE)
  set(mylib_NOT_FOUND_MESSAGE "torch was not found: add torch.utils.cmake_prefix_path to CMAKE_PREFIX_PATH")
  return()
endif()

# The wheel has a folder for each release of torch. Python's torch gives its version in one file, and libtorch in another.
set(_mylib_folder "${_mylib_package}")
if(EXISTS "${_mylib_package}/lib")
  file(GLOB _mylib_version_file "${MYLIB_TORCH_ROOT}/version.py" "${MYLIB_TORCH_ROOT}/build-version")
  set(_mylib_version "")
  foreach(_mylib_name IN LISTS _mylib_version_file)
    file(STRINGS "${_mylib_name}" _mylib_version REGEX "^(__version__|[0-9])")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${_mylib_name}")
  endforeach()
  string(REGEX MATCH "([0-9][0-9a-z.]*)(\\+(cu[0-9][0-9]))?" _mylib_version "${_mylib_version}")
  set(_mylib_folder "${_mylib_package}/lib/torch-${CMAKE_MATCH_1}")
  if(EXISTS "${_mylib_folder}-${CMAKE_MATCH_3}")
    string(APPEND _mylib_folder "-${CMAKE_MATCH_3}")
  endif()
endif()

set(_mylib_library "${_mylib_folder}/libmylib${CMAKE_SHARED_LIBRARY_SUFFIX}")
if(NOT EXISTS "${_mylib_library}")
  set(mylib_FOUND FALSE)
  set(mylib_NOT_FOUND_MESSAGE "mylib is not built for the torch in ${MYLIB_TORCH_ROOT}: \
run `python -m mylib build`, and configure afresh with mylib.cmake_prefix_path")
  return()
endif()
foreach(_mylib_name torch torch_cpu c10)
  list(APPEND _mylib_torch "${MYLIB_TORCH_ROOT}/lib/lib${_mylib_name}${CMAKE_SHARED_LIBRARY_SUFFIX}")
endforeach()

add_library(mylib::mylib SHARED IMPORTED)
set_target_properties(mylib::mylib PROPERTIES
  IMPORTED_LOCATION "${_mylib_library}"
  INTERFACE_INCLUDE_DIRECTORIES
    "${_mylib_package}/include;${MYLIB_TORCH_ROOT}/include;${MYLIB_TORCH_ROOT}/include/torch/csrc/api/include"
  INTERFACE_LINK_LIBRARIES "${_mylib_torch}"
  INTERFACE_COMPILE_FEATURES cxx_std_20)

# A program that only runs a scripted model names no symbol of these libraries, and --as-needed would drop them.
if(NOT APPLE)
  list(JOIN _mylib_torch "," _mylib_libtorch)
  set_property(TARGET mylib::mylib PROPERTY INTERFACE_LINK_OPTIONS
    "LINKER:--push-state,--no-as-needed,${_mylib_library},${_mylib_libtorch},--pop-state")
endif()
unset(_mylib_torch)
