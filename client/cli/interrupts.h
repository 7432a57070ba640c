#pragma once

// Ctrl-C, SIGTERM and SIGHUP. A second one always ends the process at once.

namespace kernelwire::cli {

// From now on, they free what the command has on its server, and then end the process.
void HandleInterrupts();

// From now on, they only make WasInterrupted true, and the command ends by itself. Never returns if
// one is ending the process already.
void DeferInterrupts();

bool WasInterrupted();

}  // namespace kernelwire::cli
