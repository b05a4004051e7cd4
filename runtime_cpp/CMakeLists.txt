cmake_minimum_required(VERSION 3.21)
project(trtcompile VERSION 0.1.0 LANGUAGES CXX)

option(TRTCOMPILE_PYTHON "Build the Python extension instead of the CMake package" OFF)
option(TRTCOMPILE_TESTS "Build the example and the unit tests, under ASan and UBSan" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT TRTCOMPILE_TESTS)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options(-Wall -Wextra)
if(TRTCOMPILE_TESTS)
  add_compile_options(-Werror -g -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
add_library(runtime STATIC
  src/cuda.cpp src/engine.cpp src/memory.cpp src/plan.cpp src/profiles.cpp src/tensor.cpp
  src/tensorrt.cpp)
add_library(trtcompile::runtime ALIAS runtime)
set_target_properties(runtime PROPERTIES
  OUTPUT_NAME trtcompile POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(runtime PUBLIC cxx_std_17)
target_include_directories(runtime PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(runtime PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(TRTCOMPILE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NB_DOMAIN trtcompile NB_SUPPRESS_WARNINGS NOMINSIZE python/module.cpp)
  target_link_libraries(_native PRIVATE runtime)
  install(TARGETS _native LIBRARY DESTINATION trtcompile)
else()
  include(CMakePackageConfigHelpers)
  write_basic_package_version_file(trtcompileConfigVersion.cmake COMPATIBILITY SameMinorVersion)
  install(TARGETS runtime EXPORT trtcompileTargets ARCHIVE DESTINATION lib)
  install(DIRECTORY include/ DESTINATION include)
  install(EXPORT trtcompileTargets NAMESPACE trtcompile:: DESTINATION lib/cmake/trtcompile)
  install(FILES trtcompileConfig.cmake ${PROJECT_BINARY_DIR}/trtcompileConfigVersion.cmake
    DESTINATION lib/cmake/trtcompile)
endif()

if(TRTCOMPILE_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
