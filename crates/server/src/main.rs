//! `weir`: the command line, and the order in which a broker starts and stops.

mod event_loop;
mod listen;
mod logger;
mod memory;
mod platform;
mod process;
mod storage;

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use weir_config::{Config, Invocation, Storage};
use weir_core::{Broker, LogKind};
use weir_store::Folder;

use event_loop::Acceptor;
use listen::Listener;
use logger::Logger;
use process::Signals;
use storage::ScribeThread;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Mosquitto's exit status for a bad command line or configuration.
const BAD_CONFIG: u8 = 3;

/// An MQTT broker for machines that cannot be babysat.
#[derive(Parser)]
#[command(name = "weir", version, disable_version_flag = true)]
struct Arguments {
    /// Read options from a file in mosquitto.conf's format
    #[arg(short, long, value_name = "FILE")]
    config_file: Option<PathBuf>,
    /// Listen on this loopback port instead of 1883, unless the file has listeners; may be repeated
    #[arg(short, long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Vec<u16>,
    /// Keep sessions, queues and retained messages on disk, in this folder
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Log everything, whatever log_type says
    #[arg(short, long)]
    verbose: bool,
    /// Print the version
    #[arg(long, action = clap::ArgAction::Version)]
    version: (),
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Work on a store that no broker is using
    #[command(subcommand)]
    Store(StoreCommand),
}

#[derive(Subcommand)]
enum StoreCommand {
    /// Read all of a store without changing it, and exit with 1 if any of it is damaged
    Check { dir: PathBuf },
}

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(outcome) => {
            _ = outcome.print();
            return ExitCode::from(if outcome.use_stderr() { BAD_CONFIG } else { 0 });
        }
    };
    if let Some(Command::Store(StoreCommand::Check { dir })) = &arguments.command {
        return storage::check(dir).map_or_else(|cause| fail(&cause, 1), |is_whole| u8::from(!is_whole).into());
    }
    let invocation = Invocation {
        data: arguments.data.as_deref(),
        file: arguments.config_file.as_deref(),
        ports: &arguments.port,
        is_verbose: arguments.verbose,
        default_memory_limit: memory::default_limit(),
    };
    match Config::load(&invocation).map(serve) {
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(cause)) => fail(&cause, 1),
        Err(problem) => fail(&problem.to_string(), BAD_CONFIG),
    }
}

fn fail(cause: &str, status: u8) -> ExitCode {
    _ = writeln!(std::io::stderr(), "Error: {cause}.");
    ExitCode::from(status)
}

fn serve(config: Config) -> Result<(), String> {
    // Before any thread starts, so that each inherits the mask.
    let signals = Signals::block()?;
    let heap = memory::Allocator::tune();
    let open_files = process::raise_open_file_limit();
    let listeners = listen::bind_all(&config.endpoints)?;
    let user = process::target_user(config.user.as_deref())?;
    let open = |storage: &Storage| {
        let owner = user.as_ref().map(|user| (user.uid.as_raw(), user.gid.as_raw()));
        Folder::open(&storage.folder, owner).map_err(|error| storage::complaint(&storage.folder, error))
    };
    let folder = config.storage.as_ref().map(open).transpose()?;
    user.iter().try_for_each(process::become_user)?;
    let logger = Logger::start(&config.log, config.settings.log_kinds)?;

    let (settings, seed) = (config.settings.clone(), seed());
    let shards = config.shards.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get));
    let (broker, shards, scribe) = match folder.zip(config.storage.as_ref()) {
        None => {
            let (broker, shards) = Broker::start(settings, shards, seed, heap);
            (broker, shards, None)
        }
        Some((folder, storage)) => storage::recover(folder, storage, (settings.memory_limit, seed as u64), &logger)
            .and_then(|store| Ok(Broker::resume(settings, shards, seed, heap, store, storage::wall_millis())?))
            .map(|(broker, shards, scribe)| (broker, shards, Some(scribe)))
            .map_err(|error| storage::complaint(&storage.folder, error))?,
    };
    announce(&config, &listeners, &logger);
    let (count, limit) = (shards.len(), config.settings.memory_limit);
    let user = user.map(|user| format!(", user {}", user.name)).unwrap_or_default();
    logger.log(LogKind::Information, &format!("Shards {count}, memory_limit {limit}, open files {open_files}{user}."));

    let acceptor = Acceptor::new(listeners, config.tcp_nodelay);
    let (fleet, loops) = event_loop::prepare(broker, shards, acceptor, signals, &logger)
        .map_err(|error| format!("cannot set up the event loops: {error}"))?;
    let scribe = scribe.map(|scribe| ScribeThread::start(scribe, &fleet)).transpose()?;
    logger.log(LogKind::Information, &format!("weir version {VERSION} running"));
    event_loop::run_all(loops)?;
    logger.log(LogKind::Information, &format!("weir version {VERSION} terminating"));
    let result = scribe.map_or(Ok(()), ScribeThread::finish);
    logger.finish();
    result
}

/// The standard library keys its hashers from the system's randomness.
fn seed() -> u128 {
    let keys = RandomState::new();
    u128::from(keys.hash_one(0)) << 64 | u128::from(keys.hash_one(1))
}

fn announce(config: &Config, listeners: &[Listener], logger: &Logger) {
    logger.log(LogKind::Information, &format!("weir version {VERSION} starting"));
    for warning in &config.warnings {
        logger.log(LogKind::Warning, &format!("Warning: {warning}."));
    }
    if config.is_local_only {
        let line = "Starting in local only mode: only this machine can connect, over loopback. To serve others, \
                    put a listener in a config file.";
        logger.log(LogKind::Warning, line);
    }
    for Listener { address, .. } in listeners {
        let family = if address.is_ipv4() { "ipv4" } else { "ipv6" };
        let line = format!("Opening {family} listen socket on port {} ({}).", address.port(), address.ip());
        logger.log(LogKind::Information, &line);
    }
    for listener in config.settings.listeners.iter().filter(|listener| !listener.allow_anonymous) {
        let line = format!("Warning: port {} admits nobody, because allow_anonymous is false.", listener.port);
        logger.log(LogKind::Warning, &line);
    }
}
