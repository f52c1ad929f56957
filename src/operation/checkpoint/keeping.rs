//! The keeper's process, from a checkpoint's start to the container's end.

use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use runsc_hooks::tool::device_map::parse_uuid;

use super::Request;
use super::preflight::Container;
use crate::gpu::bundle::Bundle;
use crate::gpu::saving::Announcement;
use crate::gpu::topology;
use crate::operation::helper::Helper;
use crate::operation::keeper::{self, Task};
use crate::runsc::spec::Spec;
use crate::runsc::{Runsc, State};

#[derive(Default)]
pub struct KeeperProcess {
    helper: Mutex<Option<Helper>>,
    /// Why the sandbox was not asked for its pieces.
    obstacle: OnceLock<String>,
}

impl KeeperProcess {
    /// Starts it if there can be a hand-over.
    pub fn start(
        &self,
        runsc: &Runsc,
        (container, bundle): (&Container, &Bundle),
        request: &Request,
        announcement: &mut Announcement,
    ) {
        if container.is_paused() {
            return self.note_pause();
        }
        if !(container.has_cuda_phase && request.gpu_buffer_on_host && bundle.has_pieces()) {
            return;
        }
        self.start_for(runsc, (&container.state, &container.spec, bundle), request.leave_running, announcement);
    }

    pub fn start_for(
        &self,
        runsc: &Runsc,
        (state, spec, bundle): (&State, &Spec, &Bundle),
        leaves_running: bool,
        announcement: &mut Announcement,
    ) {
        let likely_gpu = match &topology::of(spec)[..] {
            [only] => parse_uuid(&only.uuid),
            _ => None,
        };
        let spawn = || {
            let task = Task::Checkpoint { sentry_pid: state.pid, leaves_running };
            let (helper, socket) = keeper::spawn(runsc, &state.id, None, &bundle.path, &task)?;
            *self.helper.lock() = Some(helper);
            Ok(socket)
        };
        if let Err(error) = announcement.expect_pieces(likely_gpu, spawn) {
            self.obstacle.get_or_init(|| format!("{error:#}"));
        }
    }

    /// A paused container's pieces would be away for as long, and no later checkpoint could save them.
    pub fn note_pause(&self) {
        self.obstacle.get_or_init(|| "the container stays paused".into());
    }

    /// Why pieces would not have been handed over.
    pub fn obstacle(&self, announcement: Option<&Announcement>) -> String {
        let known = self.obstacle.get().cloned().or_else(|| announcement?.receiver.as_ref()?.obstacle());
        known.unwrap_or_else(|| "the sandbox could not export its memory, or stop the threads that use it".into())
    }

    /// Only once the container's tasks are killed, or its pieces stored for a resume.
    pub fn start_killing(&self) {
        self.helper.lock().iter().for_each(Helper::start_killing);
    }

    pub async fn wait_at_most(&self, time: Duration) {
        let helper = self.helper.lock().take();
        if let Some(helper) = helper {
            helper.wait_at_most(time).await;
        }
    }
}
