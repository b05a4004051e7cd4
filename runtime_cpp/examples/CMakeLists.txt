cmake_minimum_required(VERSION 3.21)
project(two_profiles LANGUAGES CXX)

if(NOT TARGET trtcompile::runtime)
  find_package(trtcompile 0.1 REQUIRED)
endif()

add_executable(two_profiles two_profiles.cpp)
target_link_libraries(two_profiles PRIVATE trtcompile::runtime)
