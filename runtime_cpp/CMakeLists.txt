cmake_minimum_required(VERSION 3.21)
project(trtcompile VERSION 0.2.0 LANGUAGES CXX)

option(TRTCOMPILE_PYTHON "Build the Python extension instead of the CMake package" OFF)
option(TRTCOMPILE_EXECUTORCH "Build the ExecuTorch backend, against the executorch wheel" OFF)
option(TRTCOMPILE_TESTS "Build the tests, under ASan and UBSan" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT TRTCOMPILE_TESTS)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_compile_options(-Wall -Wextra)
if(TRTCOMPILE_TESTS)
  add_compile_options(-Werror -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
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
  find_path(JANSSON_INCLUDE_DIR jansson.h)
  find_library(JANSSON_LIBRARY jansson)
  find_path(XXHASH_INCLUDE_DIR xxhash.h)
  find_library(XXHASH_LIBRARY xxhash)
  set(missing "trtcompile::model needs Jansson and xxHash (libjansson-dev and libxxhash-dev)")
  if(JANSSON_INCLUDE_DIR AND JANSSON_LIBRARY AND XXHASH_INCLUDE_DIR AND XXHASH_LIBRARY)
    set(sources
      call check container document elements formula json model outputs program routing table view)
    list(TRANSFORM sources REPLACE ".+" "src/model/\\0.cpp")
    add_library(model STATIC ${sources})
    add_library(trtcompile::model ALIAS model)
    # As one translation unit it builds much faster.
    set_target_properties(model PROPERTIES OUTPUT_NAME trtcompile_model UNITY_BUILD ON
      UNITY_BUILD_BATCH_SIZE 0 POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
    target_include_directories(model SYSTEM PRIVATE ${JANSSON_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
    target_link_libraries(model PUBLIC runtime PRIVATE ${JANSSON_LIBRARY} ${XXHASH_LIBRARY})
    install(TARGETS model EXPORT trtcompileTargets ARCHIVE DESTINATION lib)
  elseif(TRTCOMPILE_EXECUTORCH)
    message(FATAL_ERROR "${missing}, and the ExecuTorch backend needs that.")
  else()
    message(WARNING "${missing}. Without them, only trtcompile::runtime is built.")
  endif()
  if(TRTCOMPILE_EXECUTORCH)
    add_subdirectory(executorch)
  endif()

  include(CMakePackageConfigHelpers)
  write_basic_package_version_file(trtcompileConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  install(TARGETS runtime EXPORT trtcompileTargets ARCHIVE DESTINATION lib)
  install(DIRECTORY include/ DESTINATION include)
  install(EXPORT trtcompileTargets NAMESPACE trtcompile:: DESTINATION lib/cmake/trtcompile)
  install(FILES trtcompileConfig.cmake ${PROJECT_BINARY_DIR}/trtcompileConfigVersion.cmake
    DESTINATION lib/cmake/trtcompile)
endif()

if(TRTCOMPILE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
