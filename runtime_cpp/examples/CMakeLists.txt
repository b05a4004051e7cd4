cmake_minimum_required(VERSION 3.21)
project(trtcompile_examples LANGUAGES CXX)

if(NOT TARGET trtcompile::runtime)
  find_package(trtcompile 0.1 REQUIRED)
endif()

add_executable(two_profiles two_profiles.cpp)
target_link_libraries(two_profiles PRIVATE trtcompile::runtime)

if(TARGET trtcompile::model)
  foreach(name bert call_cost generate)
    add_executable(${name} ${name}.cpp)
    target_link_libraries(${name} PRIVATE trtcompile::model)
  endforeach()
endif()
