foreach(folder device plan engine telemetry rpc app)
  add_subdirectory(${folder})
endforeach()
