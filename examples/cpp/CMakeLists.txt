cmake_minimum_required(VERSION 3.18)
project(mylib_examples CXX)

find_package(mylib REQUIRED)

foreach(program call_operators run_scripted)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE mylib::mylib)
endforeach()
