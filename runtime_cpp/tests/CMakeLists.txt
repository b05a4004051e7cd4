set(TRTCOMPILE_TENSORRT "" CACHE FILEPATH "libtensorrt_rtx.so.1, for the tests that call it")
include_directories(../src)

# The definitions in these keep the linker from taking those of the library.
foreach(name host_cuda host_tensorrt piped_tensorrt)
  add_library(${name} OBJECT ${name}.cpp)
  target_link_libraries(${name} PUBLIC trtcompile::runtime)
endforeach()

foreach(name bindings engine lru_cache profiles tensorrt)
  add_executable(test_${name} test_${name}.cpp)
  target_link_libraries(test_${name} PRIVATE trtcompile::runtime)
  add_test(NAME ${name} COMMAND test_${name} ${TRTCOMPILE_TENSORRT})
endforeach()
target_link_libraries(test_engine PRIVATE host_cuda host_tensorrt)

# CUDA maps memory where ASan keeps a guard region.
set_tests_properties(tensorrt PROPERTIES ENVIRONMENT ASAN_OPTIONS=protect_shadow_gap=0)

# A program for pytest to drive: NAME_on_gpu is the real thing, and NAME_on_host needs no GPU.
function(add_driven name source)
  add_library(${name}_objects OBJECT ${source})
  target_link_libraries(${name}_objects PUBLIC ${ARGN})
  foreach(place gpu host)
    add_executable(${name}_on_${place})
    target_link_libraries(${name}_on_${place} PRIVATE ${name}_objects ${ARGN})
  endforeach()
  target_link_libraries(${name}_on_host PRIVATE host_cuda piped_tensorrt)
endfunction()

if(TARGET trtcompile::model)
  add_driven(bert ../examples/bert.cpp trtcompile::model)
  add_driven(generate ../examples/generate.cpp trtcompile::model)
  add_driven(drive_model drive_model.cpp trtcompile::model)
endif()
if(TARGET trtcompile::executorch)
  find_package(executorch CONFIG REQUIRED)
  add_driven(drive_executorch drive_executorch.cpp executorch_objects
    "-Wl,--push-state,--no-as-needed,${EXECUTORCH_RUNTIME_LIBRARY_DIR}/libexecutorch_kernels_optimized.so,--pop-state")
endif()
